"""`python -m attn_hal` is the `attn-hal` command."""

from attn_hal.cli import main

if __name__ == "__main__":
    main()

"""What SGLang needs beyond aliased imports: a few hooks, and an MLA backend. `attn_hal.install()` sets them up."""

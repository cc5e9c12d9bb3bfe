"""Builds merges in which either side of a row, or both, may be empty and hold NaN."""

import math
from dataclasses import dataclass
from typing import Literal

import torch

from attn_hal.conformance.call import Call, Layout, Source, poison


@dataclass(frozen=True)
class Merge:
    base2: bool = False
    tokens: int = 13
    heads: int = 4
    dim: int = 64
    dtype: torch.dtype = torch.bfloat16
    outputs: Literal["new", "given", "in_place"] = "new"
    lse_offset: float = 0.0
    layout: Layout = "contiguous"
    seed: int = 0

    def build(self, device: torch.device | str = "cpu") -> Call:
        source, rows = Source(self.seed, device, self.layout), (self.tokens, self.heads)
        arguments: dict[str, torch.Tensor] = {}
        for side in "ab":
            v, s = source.normal(*rows, self.dim), source.normal(*rows) * 4 + self.lse_offset
            kind = source.integers(0, 6, *rows)
            s[kind == 0], s[kind == 1], v[kind < 2] = math.inf, -math.inf, math.nan
            # Engines transpose an LSE of (H, T) to get here.
            lse = s.T.contiguous().to(device).T if self.layout == "head_major" else source.place(s, torch.float32)
            arguments |= {f"v_{side}": source.place(v, self.dtype), f"s_{side}": lse}
        if self.outputs == "given":
            arguments["v_merged"] = source.out((*rows, self.dim), self.dtype)
            arguments["s_merged"] = source.place(poison(*rows), torch.float32)
        elif self.outputs == "in_place":
            arguments |= {"v_merged": arguments["v_a"], "s_merged": arguments["s_a"]}
        return Call("merge_state" if self.base2 else "merge_state_v2", arguments)

"""Mixtures of experts and token-by-token decoding: traffic that is ragged, or tiny (chapter 10)."""

from coursekit.inference.decoding import DecodeStep, decode_step
from coursekit.inference.experts import Exchange, Routing, expert_exchange, route_tokens

__all__ = ["DecodeStep", "Exchange", "Routing", "decode_step", "expert_exchange", "route_tokens"]

"""Backbones, the packed encoder and its GPU optimizations."""

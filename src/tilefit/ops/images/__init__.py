"""Ops on images: convolutions, pools, resizing and sampling."""

"""The field's file formats, and lists of bags, to and from the long frame."""

from milr_stats.io._files import read_bags
from milr_stats.io._lists import from_bags, to_bags

__all__ = ["from_bags", "read_bags", "to_bags"]

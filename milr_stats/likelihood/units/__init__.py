"""What a likelihood adds over, where that is more than a bag."""

"""Value types that the layers share."""

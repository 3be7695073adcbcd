"""Plan a conversion as a series of transforms, then write it."""

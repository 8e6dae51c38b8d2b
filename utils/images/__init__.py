"""Image decoding, orientation, cropping, drawing and video."""

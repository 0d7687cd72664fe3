"""From a tiled kernel to instructions: buffer, pipeline, lay out, synchronize, emit."""

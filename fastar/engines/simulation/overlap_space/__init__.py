"""Simulation in overlap space, with one replica per SIMD lane. See docs/overlap-space.md.

Vectors are stored as coordinates in an orthonormal frame for each block of the inputs. A frame has
the teachers' axes, then one axis for each student, then one for each vector that the current bag
has drawn. The frames are interleaved: axis c of block b is coordinate c × block_count + b. So the
coordinates in use are always a prefix, and most loops need not distinguish the blocks.
"""

from fastar.engines.simulation.overlap_space.engine import OverlapSpace

__all__ = ["OverlapSpace"]

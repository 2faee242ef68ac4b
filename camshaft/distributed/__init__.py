"""Process groups, the mesh and collectives."""

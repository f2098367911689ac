"""The network, its layers and its losses."""

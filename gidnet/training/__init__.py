"""The trainer behind `python -m gidnet.train`."""

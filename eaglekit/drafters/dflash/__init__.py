"""DFlash, on which the other block drafters build."""

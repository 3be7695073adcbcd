"""Ask the engines what they call the modules of each MTP head."""

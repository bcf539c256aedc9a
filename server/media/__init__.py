"""Video, ignore masks and visualisation. A node never imports these."""

"""Random Myrtle networks and their features."""

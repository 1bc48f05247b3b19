"""Statistics, interaction networks and figures."""

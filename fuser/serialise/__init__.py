"""Saving compiled plans, and running saved ones. `frontends.saved` has the file format."""

"""The plan cache: finding, making and binding the plan for each call."""

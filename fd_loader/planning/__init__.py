"""From a checkpoint and a placement to the weights that one rank holds. Pure: headers and config only."""

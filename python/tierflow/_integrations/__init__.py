"""What other libraries need to work with offloaded models. `table` lists all that we change."""

"""Reading what earlier releases saved."""

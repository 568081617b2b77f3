"""What earlier releases saved or pickled."""

"""What builds the zipapp and the generated pages of the manual."""

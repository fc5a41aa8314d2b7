"""These make the zipapp, the table of builds and the manual's generated pages and scores."""

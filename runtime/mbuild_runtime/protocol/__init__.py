"""The typed requests and results that every front end translates to and from."""

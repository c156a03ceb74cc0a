"""What each kind of call does, whatever the client: a submit, a read, a wait."""

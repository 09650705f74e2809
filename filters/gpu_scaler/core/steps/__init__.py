"""What each event does to the ledger, and which effects it asks for."""

"""How an event changes the stored state, and which effects it calls for. No I/O."""

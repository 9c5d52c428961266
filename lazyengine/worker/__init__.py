"""What runs inside a lease: takes jobs, steps the engine, and sends the tokens back."""

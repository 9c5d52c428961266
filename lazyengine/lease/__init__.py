"""The caller's side of getting a GPU: asks for leases, and renews them until a call has finished."""

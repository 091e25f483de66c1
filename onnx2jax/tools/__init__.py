"""What the `inspect`, `check` and `bench` commands compute."""

"""The part of loaderd that runs in the trainer. Import its public names from `loaderd`."""

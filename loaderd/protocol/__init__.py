"""What crosses a process boundary: declarations, messages, slot layout and errors."""

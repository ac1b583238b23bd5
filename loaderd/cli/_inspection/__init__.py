"""The steps of `loaderd inspect`: survey the files, group their values into series, propose a declaration, report."""

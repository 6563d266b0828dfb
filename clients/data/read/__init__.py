"""From files to rows. `sources.load` is the way in."""

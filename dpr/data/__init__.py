"""From a file to training windows: `files` reads, `table` and `times` check, `splits` and `windows` cut."""

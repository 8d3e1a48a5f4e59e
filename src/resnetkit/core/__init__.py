"""What every other package uses: errors, files, progress and optional dependencies. No torch."""

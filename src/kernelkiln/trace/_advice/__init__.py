"""From measurements to what to do about them: rooflines, fusions and findings."""

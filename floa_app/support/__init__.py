"""What any part of the app may need: errors, files, processes and the like."""

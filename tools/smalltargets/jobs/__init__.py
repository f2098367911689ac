"""Running a resumable job of many tasks into one output directory."""

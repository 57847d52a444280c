"""What every layer needs: errors, files, the cache and facts about the machine."""

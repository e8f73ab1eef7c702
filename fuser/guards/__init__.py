"""What a traced call depended on, and the checks that it still holds."""

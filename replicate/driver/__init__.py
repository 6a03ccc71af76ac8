"""Take a call through the five phases. `recipe.run` shows them in order."""

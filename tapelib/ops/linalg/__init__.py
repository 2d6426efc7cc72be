"""Matrix products, linear systems and decompositions, with their ties."""

"""Finds mixtures of experts in a graph, however they are spelled, and gives them one form.

In that form a value has a row for each choice of each token, as [tokens, k, width]. The experts'
layers are `expert_linear`, and `sum_choices` ends the mixture. No row ever moves, so the other ops
are ordinary ones, and passes need not know that they belong to experts.

`plans` and `rows` rebuild the ops that work row by row. `loops`, `grouped`, `dense` and `buffers`
each know one way to arrange the rows.
"""

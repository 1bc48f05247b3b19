"""The search space: variables, bounds, and the encoding between positions and points.

    variables       `Real`, `Integer` and `Choice`
    bounds          parses plain bounds and integer masks
    domain          `Domain`, the validated variables and bounds, independent of dtype and device
    space           `Space`, the encoding between positions and points on one device
    decoding        maps positions to points, in eager torch or in a kernel
    linear          parses linear constraints, and projects points onto linear equalities
    normalization   encodes a policy's weights as if its observations were normalized

A point is what the objective gets. A position is its encoding, on which the engine operates.
"""

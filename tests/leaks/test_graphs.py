import random

from symmem._leaks import graphs


def test_components_are_those_of_mutual_reach():
    generator = random.Random(0)
    for _ in range(300):
        nodes = [object() for _ in range(generator.randint(1, 12))]
        edges = {id(each): generator.choices(nodes, k=generator.randrange(3)) for each in nodes}
        reach = {id(each): graphs.reach([each], edges).keys() for each in nodes}
        found = list(graphs.components(nodes, edges))
        assert sum(map(len, found)) == len(nodes)
        for component in found:
            key = id(component[0])
            mutual = {other for other in reach[key] if key in reach[other]}
            assert set(map(id, component)) == mutual | {key}
            assert graphs.is_cycle(component, edges) == bool(mutual)

"""The recursive definition of Collins and Duffy's kernel: the reference implementation for tests and the benchmark."""


def compute_reference_kernel(first, second, *, decay=1.0, include_words=True):
    def is_leaf(tree, child):
        return isinstance(child, str) or (not include_words and all(isinstance(c, str) for c in tree[child].children))

    def get_productions(tree):
        return {
            index: (node.label, [child if isinstance(child, str) else tree[child].label for child in node.children])
            for index, node in enumerate(tree)
            if not is_leaf(tree, index)
        }

    first_productions, second_productions = get_productions(first), get_productions(second)

    def count_common_fragments(first_node, second_node):
        if first_node not in first_productions or first_productions[first_node] != second_productions.get(second_node):
            return 0
        count = decay
        for children in zip(first[first_node].children, second[second_node].children, strict=True):
            count *= 1 + count_common_fragments(*children)
        return count

    return sum(count_common_fragments(a, b) for a in first_productions for b in second_productions)

/* Keeps keys in a balanced tree, through a comparison function as C libraries do. */

#include "workload.h"

enum { KEYS = 20000, INSERTIONS = 2000000 };

struct node {
    struct node *child[2];
    uint64_t key, priority;
};

static struct node nodes[KEYS], *unused = nodes;

static int compare(const uint64_t *a, const uint64_t *b)
{
    return (*a > *b) - (*a < *b);
}

int (*volatile order)(const uint64_t *, const uint64_t *) = compare;

static struct node *insert(struct node *root, uint64_t key, uint64_t priority)
{
    if (!root) {
        *unused = (struct node){.key = key, .priority = priority};
        return unused++;
    }
    int difference = order(&key, &root->key), side = difference > 0;
    if (difference == 0)
        return root;
    struct node *child = root->child[side] = insert(root->child[side], key, priority);
    if (child->priority <= root->priority)
        return root;
    root->child[side] = child->child[!side];
    child->child[!side] = root;
    return child;
}

uint64_t workload(void)
{
    uint64_t state = 1;
    struct node *root = 0;
    for (int i = 0; i < INSERTIONS; i++) {
        uint64_t key = next_random(&state) % KEYS;
        root = insert(root, key, next_random(&state));
    }
    return root->key;
}

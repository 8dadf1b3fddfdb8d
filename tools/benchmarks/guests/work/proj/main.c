#include <stdio.h>

int count_words(const char *text);
int sum(const char *numbers);

int main(void)
{
    printf("the answer is %d\n", sum("19 20") + count_words("one two three"));
}

#include <string.h>

int count_words(const char *text)
{
    int count = 0;
    for (; *(text += strspn(text, " ")); text += strcspn(text, " "))
        count++;
    return count;
}

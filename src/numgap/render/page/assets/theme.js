// The theme is the reader's, so the browser keeps it and a shared link does not.

const THEME_KEY = "numgap-theme";

export function restoreTheme() {
  try {
    document.documentElement.style.colorScheme = localStorage.getItem(THEME_KEY) ?? "";
  } catch {
    // A notebook's frame has no storage.
  }
}

export function toggleTheme() {
  const { style } = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const chosen = (style.colorScheme || system) === "dark" ? "light" : "dark";
  style.colorScheme = chosen;
  try {
    // Switching back hands the choice to the system again.
    if (chosen === system) localStorage.removeItem(THEME_KEY);
    else localStorage.setItem(THEME_KEY, chosen);
  } catch {
    // It then holds until the page is closed.
  }
}
